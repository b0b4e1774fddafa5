"""Measurements of a finished run. Each result carries its protocol and an error bar."""
