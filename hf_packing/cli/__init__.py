"""The ``hf-packing`` command."""
