"""ESM-2 with transformers alone: the peer, and random models that need no download."""

from pathlib import Path

import numpy as np

_TOKENS = ["<cls>", "<pad>", "<eos>", "<unk>", *"LAGVSERTIDPKQNFYMHWCXBUZO.-", "<null_1>", "<mask>"]


def make_transformers_embedder(name, device="cpu"):
    """Return a function that embeds sequences one at a time, so that nothing is padded."""
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)
    model.to(device)

    @torch.inference_mode()
    def embed_sequence(sequence):
        output = model(**tokenizer(sequence, return_tensors="pt").to(device))
        return output.last_hidden_state[0, 1:-1].mean(dim=0).cpu().numpy()

    return lambda sequences: np.array([embed_sequence(sequence) for sequence in sequences])


def save_random_model(directory, layers, width):
    import torch
    from transformers import EsmConfig, EsmModel, EsmTokenizer

    vocabulary = Path(directory, "vocab.txt")
    vocabulary.write_text("\n".join(_TOKENS))
    EsmTokenizer(str(vocabulary)).save_pretrained(directory)
    config = EsmConfig(
        vocab_size=len(_TOKENS),
        pad_token_id=_TOKENS.index("<pad>"),
        mask_token_id=_TOKENS.index("<mask>"),
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=20,
        position_embedding_type="rotary",
        token_dropout=True,
    )
    torch.manual_seed(0)
    EsmModel(config).save_pretrained(directory)
