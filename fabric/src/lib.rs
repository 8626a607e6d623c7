//! The provider-neutral rules of Weft, and the transport trait.
