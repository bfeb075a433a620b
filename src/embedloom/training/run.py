from embedloom.training.trainer import fit as fit  # forwarding
