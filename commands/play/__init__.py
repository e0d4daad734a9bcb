"""`play`: a web page that steers a world model live, and its server."""
