"""Model execution that the captioner and the reader share: token-tree decoding, and int8 graphs for CPUs."""
