"""TFRecord shards with a description beside them. Only `datasets` needs TensorFlow."""
