//! The types that a tensor can hold.

pub(crate) mod sealed {
    /// Implement it only for a type that is laid out as `DTYPE` says, and for which all-zero bytes
    /// are a value.
    pub trait Sealed {
        const DTYPE: i32;
    }
}

/// A float, an integer or `bool`.
pub trait Element: Copy + sealed::Sealed {}

/// `f32`, `f64`, [`F16`] or [`Bf16`].
pub trait Float: Element {
    /// The type of losses and log-probabilities: `f64` for `f64`, and otherwise `f32`.
    type Real: Float;
}

/// Any integer type from `i8` to `u64`.
pub trait Id: Element {}

/// `bool`, or `u8` in which any non-zero value selects.
pub trait Mask: Element {}

macro_rules! half {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[repr(transparent)]
        pub struct $name(pub u16);

        impl $name {
            /// The same memory, not a copy.
            pub fn from_bits(bits: &[u16]) -> &[Self] {
                // SAFETY: the type is a transparent u16.
                unsafe { std::slice::from_raw_parts(bits.as_ptr().cast(), bits.len()) }
            }

            /// The same memory, not a copy.
            pub fn from_bits_mut(bits: &mut [u16]) -> &mut [Self] {
                // SAFETY: the type is a transparent u16.
                unsafe { std::slice::from_raw_parts_mut(bits.as_mut_ptr().cast(), bits.len()) }
            }
        }
    };
}

half!(
    /// The bits of an IEEE half-precision number.
    F16
);
half!(
    /// The bits of a bfloat16 number.
    Bf16
);

macro_rules! elements {
    ($($name:ty = $dtype:ident $(: $kind:ident)?),*) => {$(
        impl sealed::Sealed for $name {
            const DTYPE: i32 = crate::ffi::$dtype;
        }
        impl Element for $name {}
        $(impl $kind for $name {})?
    )*};
}

elements!(bool = BOOL: Mask, F16 = FLOAT16, Bf16 = BFLOAT16, f32 = FLOAT32, f64 = FLOAT64);
elements!(i8 = INT8: Id, u8 = UINT8: Id, i16 = INT16: Id, u16 = UINT16: Id);
elements!(i32 = INT32: Id, u32 = UINT32: Id, i64 = INT64: Id, u64 = UINT64: Id);

impl Mask for u8 {}

impl Float for F16 {
    type Real = f32;
}
impl Float for Bf16 {
    type Real = f32;
}
impl Float for f32 {
    type Real = f32;
}
impl Float for f64 {
    type Real = f64;
}
