import pytest
import torch


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """The folder of a tiny pretrained model, with tied embeddings."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=20, tie_word_embeddings=True, **sizes))
    model.save_pretrained(folder := tmp_path_factory.mktemp("base"))
    return folder
