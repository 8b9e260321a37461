"""Running NearGPU inside another Python environment."""
