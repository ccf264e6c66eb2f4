"""Works out what the subgraph round each Softmax computes. It knows no format and no target."""
