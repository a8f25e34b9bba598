"""How closely quantized models follow their float ones, on trained models and real inputs."""
