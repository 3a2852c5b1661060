"""Training scripts written from a seed. Each must resume with the bits of torchrun, or be refused for its slip."""
