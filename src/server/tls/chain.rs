//! Completing the server's certificate chain with the intermediates in `tls-ca`, as OpenSSL does.

use rustls::pki_types::CertificateDer;
use x509_parser::prelude::{ParsedExtension, X509Certificate, parse_x509_certificate};

/// Appends the issuers of the last certificate of `chain` that are among `candidates`. A root is
/// left out, since clients must have it already.
pub fn complete_chain(
    chain: &mut Vec<CertificateDer<'static>>,
    candidates: &[CertificateDer<'static>],
) {
    while let Some(issuer) = chain.last().and_then(|last| find_intermediate(last, candidates)) {
        // Two CAs may have signed each other.
        if chain.contains(issuer) {
            return;
        }
        chain.push(issuer.clone());
    }
}

/// Returns the issuer of `der`, unless that is a root. Among an issuer's renewals, a valid one is
/// preferred.
fn find_intermediate<'a>(
    der: &[u8],
    candidates: &'a [CertificateDer<'static>],
) -> Option<&'a CertificateDer<'static>> {
    let (_, certificate) = parse_x509_certificate(der).ok()?;
    let parsed =
        candidates.iter().filter_map(|der| Some((der, parse_x509_certificate(der).ok()?.1)));
    let (issuer_der, issuer) = parsed
        .filter(|(_, candidate)| is_issued_by(&certificate, candidate))
        .max_by_key(|(_, issuer)| (issuer.validity().is_valid(), issuer.validity().not_after))?;
    (!is_issued_by(&issuer, &issuer)).then_some(issuer_der)
}

/// Compares names, and key identifiers where both certificates have them. Clients verify the
/// signatures.
fn is_issued_by(certificate: &X509Certificate<'_>, issuer: &X509Certificate<'_>) -> bool {
    let authority_key_id =
        certificate.iter_extensions().find_map(|extension| match extension.parsed_extension() {
            ParsedExtension::AuthorityKeyIdentifier(authority) => authority.key_identifier.as_ref(),
            _ => None,
        });
    let subject_key_id =
        issuer.iter_extensions().find_map(|extension| match extension.parsed_extension() {
            ParsedExtension::SubjectKeyIdentifier(key_id) => Some(key_id),
            _ => None,
        });
    certificate.issuer().as_raw() == issuer.subject().as_raw()
        && authority_key_id.zip(subject_key_id).is_none_or(|(expected, actual)| expected == actual)
}
