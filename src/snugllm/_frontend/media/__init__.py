"""Images and audio, from a request's files to what the towers take. Its libraries load only when needed."""
