//! Takes off what editors and files of variables put around a value.

use std::io::Read;

use encoding_rs_io::DecodeReaderBytesBuilder;

/// UTF-8 in place of text that starts with a byte order mark. Other bytes stay as they are: a secret need not be text.
pub fn decoded(bytes: &[u8]) -> Vec<u8> {
    let mut text = Vec::new();
    let mut reader = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
    reader.read_to_end(&mut text).expect("reading a slice cannot fail");
    text
}

/// Without space around it, nor the pair of quotes that `docker run --env-file` leaves.
pub fn bare(value: &[u8]) -> &[u8] {
    match value.trim_ascii() {
        [b'"', inner @ .., b'"'] | [b'\'', inner @ .., b'\''] => inner.trim_ascii(),
        value => value,
    }
}
