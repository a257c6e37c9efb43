"""The ways to run one step on fixed tensors, and the policy that chooses among them."""
