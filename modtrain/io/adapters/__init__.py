"""Any source of batches behind one interface, which gives whole epochs and can be resumed.

`EpochIterator` reads a `DataAdapter`, which reads the source. `adapt` picks the adapter:

    DataAdapter
    ├── BuiltinAdapter          our own iterators
    └── ReplayAdapter           anything else: resumes by reading the epoch again
        ├── StatefulAdapter     a source with its own `state_dict` and `load_state_dict`
        ├── RollOverAdapter, MXDataIterAdapter      real MXNet's iterators
        └── PluginAdapter       DALI's own iterators
"""
