"""A direct implementation of the LMPO formula, with no prefix sharing: the reference for tests and benchmarks."""

import torch


def compute_naive_logprobs(backbone, latents, prompt, reply_ids, temperature):
    """One full pass over one turn."""
    token_embeddings = backbone.get_input_embeddings()(
        torch.tensor([*prompt.token_ids, *reply_ids], device=backbone.device)
    )
    inputs = torch.cat(
        [
            token_embeddings[: prompt.latents_at],
            latents.to(token_embeddings.dtype),
            token_embeddings[prompt.latents_at :],
        ]
    )
    logits = backbone(inputs_embeds=inputs[None], use_cache=False, logits_to_keep=len(reply_ids) + 1).logits[0, :-1]
    return (logits.float() / temperature).log_softmax(-1)[range(len(reply_ids)), list(reply_ids)]


def run_naive_backward(backbone, composer, groups, clip, correction=True):
    """Adds the gradient of -J to the composer's, and returns -J."""
    total_loss = 0.0
    for group in groups:
        rewards = torch.tensor([sample.reward for sample in group.samples])
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
        token_count = sum(len(turn.reply_ids) for sample in group.samples for turn in sample.completions)
        for sample, advantage in zip(group.samples, advantages.tolist(), strict=True):
            for turn in sample.completions:
                latents = composer([turn.prompt.latents.composer_input])[0]
                logprobs = compute_naive_logprobs(backbone, latents, turn.prompt, turn.reply_ids, group.temperature)
                ratio = (logprobs - (logprobs.new_tensor(turn.logprobs) if correction else logprobs.detach())).exp()
                objective = torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)
                loss = -objective.sum() / token_count / len(groups)
                loss.backward()
                total_loss += loss.item()
    return total_loss
