"""Random Gemma 4 drafters, and transformers' own drafts from them."""

import torch
import transformers

from support.random_models import randomize

ALWAYS = {"num_speculative_tokens_per_batch_size": [[1, 512, 4]]}  # so that no clock has a say


def record_drafts(engine):
    """A list that gains each proposal's (position, drafts)."""
    seen, propose = [], engine.runner.drafter.propose

    def recording(batch, count):
        drafts = propose(batch, count)
        seen.extend(zip(batch.positions.tolist(), drafts.tolist(), strict=True))
        return drafts

    engine.runner.drafter.propose = recording
    return seen


def save_random_drafter(folder, target_config, centroids=False):
    fields = target_config.get_text_config().to_dict()
    wide = next(iter(fields["per_layer_config"].values()))
    fields |= {
        "model_type": "gemma4_text",
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "per_layer_config": {"1": wide},
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
        "enable_moe_block": False,
        "use_double_wide_mlp": False,
        "use_bidirectional_attention": None,
    }
    config = transformers.Gemma4AssistantConfig(
        text_config=fields,
        backbone_hidden_size=target_config.get_text_config().hidden_size,
        use_ordered_embeddings=centroids,
        num_centroids=16,
        centroid_intermediate_top_k=2,
    )
    drafter = transformers.Gemma4AssistantForCausalLM(config).eval()
    if head := drafter.masked_embedding:
        head.token_ordering = head.token_ordering.float()
    randomize(drafter, seed=1)
    if head:
        head.token_ordering = torch.randperm(len(head.token_ordering), generator=torch.manual_seed(0))
    drafter.save_pretrained(folder)
    return drafter


@torch.no_grad()
def oracle_drafts(target, drafter, token_ids, count):
    """The guesses after the last token, which the target has yet to run."""
    read = target.model(torch.tensor([token_ids[:-1]]), use_cache=False, return_shared_kv_states=True)
    window = target.config.sliding_window
    states = dict(read.shared_kv_states)
    states["sliding_attention"] = tuple(side[:, :, -window:] for side in states["sliding_attention"])
    hidden, drafts = read.last_hidden_state[:, -1:], token_ids[-1:]
    for _ in range(count):
        joined = torch.cat([target.model.embed_tokens(torch.tensor([drafts[-1:]])), hidden], -1)
        position = torch.tensor([[len(token_ids) - 2]])
        output = drafter(inputs_embeds=joined, position_ids=position, shared_kv_states=states)
        hidden = output.last_hidden_state
        drafts.append(int(output.logits[0, -1].argmax()))
    return drafts[1:]
