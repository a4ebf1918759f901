"""ESM-2 embeddings. Only `featurizer`, `cache` and `anomalies` can be imported without torch."""
