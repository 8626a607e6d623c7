//! The three forms of declaration. Each also lists what it declared, for the layout test.

/// Groups of constants that share a type and a description.
macro_rules! constants {
    ($(#[doc = $doc:literal] $type:ty { $($name:ident = $value:expr,)* })*) => {
        $($(#[doc = $doc] pub const $name: $type = $value;)*)*

        #[cfg(test)]
        pub(crate) const CONSTANTS: &[(&str, u64)] = &[$($((stringify!($name), $name as u64),)*)*];
    };
}

/// Plain C structs. The list of their layouts is named first.
macro_rules! structs {
    ($layouts:ident: $(
        $(#[$doc:meta])* struct $name:ident { $($(#[$note:meta])* $field:ident: $type:ty,)* }
    )*) => {
        $(
            $(#[$doc])*
            #[repr(C)]
            #[derive(Clone, Copy, Debug)]
            #[allow(missing_docs, reason = "libfabric's man pages describe the fields")]
            pub struct $name { $($(#[$note])* pub $field: $type,)* }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: every field is an integer, a raw pointer, an optional function or a
                    // struct of those, and all of them may be zero.
                    unsafe { core::mem::zeroed() }
                }
            }
        )*

        #[cfg(test)]
        pub(crate) const $layouts: &[crate::layout::Struct] = &[$(crate::layout::Struct {
            name: stringify!($name),
            size: size_of::<$name>(),
            fields: &[$((stringify!($field), core::mem::offset_of!($name, $field), size_of::<$type>()),)*],
        },)*];
    };
    ($($structs:tt)*) => { structs! { STRUCTS: $($structs)* } };
}

/// Tables of operations: the table's own `size`, then one slot per function.
macro_rules! tables {
    ($($(#[$doc:meta])* struct $name:ident { $(fn $slot:ident($($args:tt)*) -> $result:ty;)* })*) => {
        structs! { TABLES: $(
            $(#[$doc])*
            struct $name {
                size: usize,
                $($slot: Option<unsafe extern "C" fn($($args)*) -> $result>,)*
            }
        )* }
    };
}
