"""The kinds of noise. Their forward processes run on the host, from given uniform draws."""
