"""The trainer's side: split a batch, schedule it, and inject the gradients that come back."""
