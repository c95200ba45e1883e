//! The byte encoding of messages: little-endian numbers, counted lists, and one-byte enum tags.

/// The longest list of anything but bytes. A short encoding can stand for a large value, so the
/// size of a frame alone does not bound the memory that decoding takes.
pub const MAX_LIST: usize = 16 * 1024;

/// Bytes that are not the encoding of any message.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Malformed;

/// A value that crosses the channel.
pub trait Wire: Sized {
    /// Appends the value's encoding.
    fn put(&self, out: &mut Vec<u8>);

    /// Takes one value from the front of `input`.
    fn take(input: &mut &[u8]) -> Result<Self, Malformed>;

    /// Appends many values. Bytes override this with a copy.
    fn put_many(values: &[Self], out: &mut Vec<u8>) {
        values.iter().for_each(|value| value.put(out));
    }

    /// Takes `count` values. Bytes override this with a copy.
    fn take_many(count: usize, input: &mut &[u8]) -> Result<Vec<Self>, Malformed> {
        if count > MAX_LIST {
            return Err(Malformed);
        }
        (0..count).map(|_| Self::take(input)).collect()
    }

    /// Decodes a value that fills all of `bytes`.
    fn decode(mut bytes: &[u8]) -> Result<Self, Malformed> {
        let value = Self::take(&mut bytes)?;
        if bytes.is_empty() { Ok(value) } else { Err(Malformed) }
    }
}

impl Wire for u8 {
    fn put(&self, out: &mut Vec<u8>) {
        out.push(*self);
    }

    fn take(input: &mut &[u8]) -> Result<Self, Malformed> {
        input.split_off_first().copied().ok_or(Malformed)
    }

    fn put_many(values: &[Self], out: &mut Vec<u8>) {
        out.extend_from_slice(values);
    }

    fn take_many(count: usize, input: &mut &[u8]) -> Result<Vec<Self>, Malformed> {
        input.split_off(..count).map(<[u8]>::to_vec).ok_or(Malformed)
    }
}

macro_rules! numbers {
    ($($number:ty),*) => {$(
        impl Wire for $number {
            fn put(&self, out: &mut Vec<u8>) {
                out.extend_from_slice(&self.to_le_bytes());
            }

            fn take(input: &mut &[u8]) -> Result<Self, Malformed> {
                let (bytes, rest) = input.split_first_chunk().ok_or(Malformed)?;
                *input = rest;
                Ok(Self::from_le_bytes(*bytes))
            }
        }
    )*};
}
numbers!(u16, u32, u64, i32, i64);

impl Wire for bool {
    fn put(&self, out: &mut Vec<u8>) {
        out.push(u8::from(*self));
    }

    fn take(input: &mut &[u8]) -> Result<Self, Malformed> {
        match u8::take(input)? {
            0 => Ok(false),
            1 => Ok(true),
            _ => Err(Malformed),
        }
    }
}

impl<T: Wire> Wire for Vec<T> {
    fn put(&self, out: &mut Vec<u8>) {
        (self.len() as u32).put(out);
        T::put_many(self, out);
    }

    fn take(input: &mut &[u8]) -> Result<Self, Malformed> {
        T::take_many(u32::take(input)? as usize, input)
    }
}

impl Wire for String {
    fn put(&self, out: &mut Vec<u8>) {
        (self.len() as u32).put(out);
        out.extend_from_slice(self.as_bytes());
    }

    fn take(input: &mut &[u8]) -> Result<Self, Malformed> {
        String::from_utf8(Vec::take(input)?).map_err(|_| Malformed)
    }
}

impl<T: Wire> Wire for Option<T> {
    fn put(&self, out: &mut Vec<u8>) {
        self.is_some().put(out);
        if let Some(value) = self {
            value.put(out);
        }
    }

    fn take(input: &mut &[u8]) -> Result<Self, Malformed> {
        bool::take(input)?.then(|| T::take(input)).transpose()
    }
}

impl<A: Wire, B: Wire> Wire for (A, B) {
    fn put(&self, out: &mut Vec<u8>) {
        self.0.put(out);
        self.1.put(out);
    }

    fn take(input: &mut &[u8]) -> Result<Self, Malformed> {
        Ok((A::take(input)?, B::take(input)?))
    }
}

/// Declares a struct whose encoding is that of its fields, in order.
macro_rules! wire_struct {
    ($(#[$attribute:meta])* $name:ident { $($(#[$doc:meta])* $field:ident: $type:ty,)* }) => {
        $(#[$attribute])*
        #[derive(Debug, Clone, PartialEq, Eq)]
        pub struct $name { $($(#[$doc])* pub $field: $type,)* }

        impl $crate::protocol::Wire for $name {
            fn put(&self, out: &mut Vec<u8>) {
                $($crate::protocol::Wire::put(&self.$field, out);)*
            }

            fn take(input: &mut &[u8]) -> Result<Self, $crate::protocol::Malformed> {
                Ok(Self { $($field: $crate::protocol::Wire::take(input)?,)* })
            }
        }
    };
}

/// Declares an enum whose encoding is the variant's tag and then its fields.
macro_rules! wire_enum {
    ($(#[$attribute:meta])* $name:ident {
        $($(#[$doc:meta])* $tag:literal => $variant:ident $({ $($field:ident: $type:ty),* $(,)? })?,)*
    }) => {
        $(#[$attribute])*
        #[derive(Debug, Clone, PartialEq, Eq)]
        pub enum $name {
            $($(#[$doc])* $variant $({ $(#[doc = "See the variant."] $field: $type),* })?,)*
        }

        impl $crate::protocol::Wire for $name {
            fn put(&self, out: &mut Vec<u8>) {
                match self {
                    $(Self::$variant $({ $($field),* })? => {
                        out.push($tag);
                        $($($crate::protocol::Wire::put($field, out);)*)?
                    })*
                }
            }

            fn take(input: &mut &[u8]) -> Result<Self, $crate::protocol::Malformed> {
                match <u8 as $crate::protocol::Wire>::take(input)? {
                    $($tag => Ok(Self::$variant $({
                        $($field: $crate::protocol::Wire::take(input)?),*
                    })?),)*
                    _ => Err($crate::protocol::Malformed),
                }
            }
        }
    };
}

pub(crate) use {wire_enum, wire_struct};
