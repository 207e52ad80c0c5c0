"""Where rows and models come from. Nothing here imports torch."""
