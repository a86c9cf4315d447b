//! Extracts the user name from a client certificate, in RabbitMQ's format.

use x509_parser::asn1_rs::{BmpString, Tag};
use x509_parser::prelude::{AttributeTypeAndValue, GeneralName, X509Name, parse_x509_certificate};

/// The attributes that have a short name in a distinguished name. Any other is written as its OID.
const ATTRIBUTES: &[(&str, &str)] = &[
    ("0.9.2342.19200300.100.1.1", "UID"),
    ("0.9.2342.19200300.100.1.25", "DC"),
    ("1.2.840.113549.1.9.1", "EMAILADDRESS"),
    ("2.5.4.3", "CN"),
    ("2.5.4.4", "SN"),
    ("2.5.4.5", "SERIALNUMBER"),
    ("2.5.4.6", "C"),
    ("2.5.4.7", "L"),
    ("2.5.4.8", "ST"),
    ("2.5.4.9", "STREET"),
    ("2.5.4.10", "O"),
    ("2.5.4.11", "OU"),
    ("2.5.4.12", "TITLE"),
    ("2.5.4.42", "GIVENNAME"),
    ("2.5.4.43", "INITIALS"),
    ("2.5.4.44", "GENERATIONQUALIFIER"),
    ("2.5.4.65", "PSEUDONYM"),
];

/// The part of a client's certificate that names its user.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum LoginFrom {
    /// Do not authenticate by certificate
    #[default]
    Off,
    /// The subject's common name
    CommonName,
    /// The whole subject, as in CN=sensor,O=Plant
    DistinguishedName,
    /// The first DNS name among the subject's alternative names
    SanDns,
    /// The first e-mail address among the subject's alternative names
    SanEmail,
    /// The first URI among the subject's alternative names
    SanUri,
}

impl LoginFrom {
    /// Returns the name of this kind in the verified certificate `der`, if it has one.
    pub(super) fn extract_name(self, der: &[u8]) -> Option<Box<str>> {
        let (_, certificate) = parse_x509_certificate(der).ok()?;
        let name = match self {
            Self::Off => return None,
            Self::CommonName => {
                let names = certificate.subject().iter_common_name().map(decode_attribute);
                Option::<Vec<_>>::from_iter(names)?.join(",")
            }
            Self::DistinguishedName => format_distinguished_name(certificate.subject())?,
            Self::SanDns | Self::SanEmail | Self::SanUri => {
                let names = &certificate.subject_alternative_name().ok()??.value.general_names;
                names.iter().find_map(|name| match (self, name) {
                    (Self::SanDns, GeneralName::DNSName(name))
                    | (Self::SanEmail, GeneralName::RFC822Name(name))
                    | (Self::SanUri, GeneralName::URI(name)) => Some(name.to_string()),
                    _ => None,
                })?
            }
        };
        (!name.is_empty()).then(|| name.into())
    }
}

/// Formats `subject` as in RFC 4514, which puts the last component first.
fn format_distinguished_name(subject: &X509Name<'_>) -> Option<String> {
    let format_attribute = |attribute: &AttributeTypeAndValue<'_>| {
        let oid = attribute.attr_type().to_id_string();
        let known = ATTRIBUTES.iter().find(|(other, _)| *other == oid);
        Some(format!(
            "{}={}",
            known.map_or(&*oid, |(_, name)| name),
            escape_value(&decode_attribute(attribute)?)
        ))
    };
    let parts = subject.iter().map(|part| {
        Some(Option::<Vec<_>>::from_iter(part.iter().map(format_attribute))?.join("+"))
    });
    let mut parts = Option::<Vec<_>>::from_iter(parts)?;
    parts.reverse();
    Some(parts.join(","))
}

fn decode_attribute(attribute: &AttributeTypeAndValue<'_>) -> Option<String> {
    let value = attribute.attr_value();
    match value.tag() {
        Tag::TeletexString => Some(value.data.iter().map(|&latin1| char::from(latin1)).collect()),
        Tag::BmpString => BmpString::try_from(value.clone()).ok().map(|text| text.string()),
        _ => attribute.as_str().ok().map(Into::into),
    }
}

/// Escapes an attribute value. RFC 4514 allows any byte in hex, and RabbitMQ uses that from `~`
/// upward.
fn escape_value(value: &str) -> String {
    let escape_byte = |(index, byte): (usize, u8)| match (byte, char::from(byte)) {
        (..b' ' | b'~'.., _) => format!("\\{byte:02X}"),
        (_, character @ ('"' | '+' | ',' | ';' | '<' | '>' | '\\')) => format!("\\{character}"),
        (_, character @ (' ' | '#')) if index == 0 => format!("\\{character}"),
        (_, ' ') if index == value.len() - 1 => "\\ ".into(),
        (_, character) => character.into(),
    };
    value.bytes().enumerate().map(escape_byte).collect()
}

#[cfg(test)]
mod tests {
    use rcgen::{CertificateParams, DistinguishedName, DnType, DnValue, KeyPair, SanType};

    use super::*;

    fn extract_test_name(from: LoginFrom, params: &CertificateParams) -> Option<Box<str>> {
        from.extract_name(params.self_signed(&KeyPair::generate().unwrap()).unwrap().der())
    }

    #[test]
    fn extracts_each_kind_of_name() {
        let mut params = CertificateParams::new(["a.example".into(), "b.example".into()]).unwrap();
        params.subject_alt_names.push(SanType::URI("spiffe://plant/pump".try_into().unwrap()));
        params.distinguished_name = DistinguishedName::new();
        assert_eq!(extract_test_name(LoginFrom::CommonName, &params), None);
        let subject = &mut params.distinguished_name;
        subject.push(DnType::CustomDnType(vec![2, 5, 4, 17]), "#1 ");
        subject.push(DnType::OrganizationName, "Pumps,CN=admin");
        subject.push(DnType::CommonName, DnValue::BmpString("Zoë".try_into().unwrap()));
        for (from, expected) in [
            (LoginFrom::CommonName, Some("Zoë")),
            (LoginFrom::DistinguishedName, Some(r"CN=Zo\C3\AB,O=Pumps\,CN=admin,2.5.4.17=\#1\ ")),
            (LoginFrom::SanDns, Some("a.example")),
            (LoginFrom::SanUri, Some("spiffe://plant/pump")),
            (LoginFrom::SanEmail, None),
            (LoginFrom::Off, None),
        ] {
            assert_eq!(extract_test_name(from, &params).as_deref(), expected);
        }
    }
}
