"""Any source of batches behind one interface, which gives whole epochs and can be resumed."""
