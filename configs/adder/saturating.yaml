_target_: amnn.adders.saturating
bits: 32
