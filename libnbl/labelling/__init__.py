"""The labelling page: a web server on loopback, and the files that it serves."""
