"""The parts of `ci/gpu-bundle`, and of the `run` that it leaves in a bundle."""
