"""Plain computations that the trainer's results are compared with."""

import torch


def get_trained_weights(trainer):
    return {name: weight.detach().clone() for name, weight in trainer.model.named_parameters() if weight.requires_grad}


def compute_stock_loss(model, examples, listwise_weight=0.0):
    """Return the loss from transformers' own, with each answer as a separate sequence."""
    total = 0
    for example in examples:
        logprobs = []
        for completion in example.completions:
            input_ids = torch.tensor([example.prompt_ids + completion.token_ids])
            labels = torch.tensor([(-100,) * len(example.prompt_ids) + completion.token_ids])
            logprobs.append(-model(input_ids=input_ids, labels=labels).loss * len(completion.token_ids))
        for completion, logprob in zip(example.completions, logprobs, strict=True):
            ranking_logprob = logprob - torch.stack(logprobs).logsumexp(0)
            total -= completion.weight * (logprob + listwise_weight * ranking_logprob)
    return total / sum(example.loss_weight for example in examples)


def run_training_step(trainer):
    """Return the trainer's loss and gradients on all of its examples."""
    batches, loss_weight = trainer.get_batch_samples(iter([{"examples": trainer.train_dataset}]), 1, "cpu")
    loss = trainer.training_step(trainer.model, batches[0], loss_weight)
    gradients = {
        name: weight.grad.clone() for name, weight in trainer.model.named_parameters() if weight.requires_grad
    }
    trainer.model.zero_grad()
    return loss, gradients
