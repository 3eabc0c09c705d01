"""Dataset readers, and the pipeline that converts samples to training batches."""
