"""Cross-entropy together with the product that makes its logits."""
