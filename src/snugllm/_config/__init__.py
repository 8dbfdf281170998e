"""What is settled before weights load: the options, the model's shape, the cache's formats and the hub."""
