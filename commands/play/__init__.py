"""The web page and the server of `litloom play`."""
