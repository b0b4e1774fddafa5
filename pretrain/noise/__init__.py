"""Forward processes and their bridges, on the host, as functions of given uniform draws."""
