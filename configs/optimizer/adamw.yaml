_target_: torch.optim.AdamW
lr: 1.0e-3
weight_decay: 0.05
