//! Raw Level Zero declarations, loaded at run time.
