"""The looped transformer. This package imports only torch and its own files."""
