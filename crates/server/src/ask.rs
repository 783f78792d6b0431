//! A request, as the APIs' translations get it.

use crate::access::Client;
use crate::error::Result;
use crate::field::Field;

pub(crate) struct Ask<'a> {
    pub(crate) body: Field<'a>,
    /// The body as it came, for what parsing it as a `Value` would lose.
    pub(crate) bytes: &'a [u8],
    pub(crate) client: Client,
}

impl Ask<'_> {
    /// The client is part of the salt, so that no client can find out what another has sent.
    pub(crate) fn cache_salt(&self) -> Result<String> {
        Ok(format!("{:?} {}", self.client, self.body.get("cache_salt").or("")?))
    }
}
