_target_: amnn.multipliers.LearnedCircuit
bits: 6
signed: false
budget: 800 # transistors
