//! Values of any shape, as bytes.

use std::any::type_name;

use serde::{Deserialize, Serialize};

use super::Data;
use crate::{Error, ErrorKind, Result};

/// With the feature `serde`. These two give every verb serde values, in the format of the crate `postcard`.
///
/// The format does not describe itself: both ends name one type, and it may not use `flatten`, `untagged` or
/// `skip_serializing_if`.
///
/// ```
/// let data = allhands::Data::encode(&("shard", vec![3u32, 5]))?;
/// assert_eq!(data.decode::<(&str, Vec<u32>)>()?, ("shard", vec![3, 5]));
/// # Ok::<(), allhands::Error>(())
/// ```
impl Data {
    /// The bytes of `value`.
    ///
    /// # Errors
    /// [`Codec`](ErrorKind::Codec) if the format cannot hold it.
    pub fn encode<V: Serialize + ?Sized>(value: &V) -> Result<Self> {
        let failed = |error| Error::new(ErrorKind::Codec, format!("cannot encode {}: {error}", type_name::<V>()));
        postcard::to_stdvec(value).map(Self::from).map_err(failed)
    }

    /// The value that was encoded, which may borrow from these bytes.
    ///
    /// # Errors
    /// [`Codec`](ErrorKind::Codec) unless the bytes are exactly one `V`.
    pub fn decode<'a, V: Deserialize<'a>>(&'a self) -> Result<V> {
        let fault = match postcard::take_from_bytes(self) {
            Ok((value, [])) => return Ok(value),
            Ok((_, rest)) => format!("{} are left over", rest.len()),
            Err(error) => error.to_string(),
        };
        let (len, name) = (self.len(), type_name::<V>());
        let message = format!("cannot decode {len} bytes as {name}: {fault}; was that type encoded?");
        Err(Error::new(ErrorKind::Codec, message))
    }
}
