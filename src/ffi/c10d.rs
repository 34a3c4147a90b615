//! libtorch's network back ends.
