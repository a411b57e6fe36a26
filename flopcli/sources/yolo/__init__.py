"""Ultralytics models: checkpoints, YAML files and released names."""
