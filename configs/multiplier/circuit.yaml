_target_: amnn.multipliers.LearnedCircuit
bits: 6
signed: false
budget: 800 # for LearnedCircuit's own estimate of its area
