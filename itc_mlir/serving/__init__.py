"""`itc serve`: a thin layer of HTTP over saved pipelines. It needs the extra `serve`."""
