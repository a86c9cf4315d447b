use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use trivium_broker::adapter::Output;

use super::*;

type Headers = Vec<(Vec<u8>, Vec<u8>)>;

const BODY_BYTES_MAX: usize = 1 << 20;

/// Decodes `stream`, split into chunks of `chunk_sizes`, into each frame's headers and body.
fn decode_stream(
    version: Version,
    stream: &[u8],
    chunk_sizes: &[usize],
) -> Result<Vec<(Headers, Vec<u8>)>> {
    let mut decoder = Decoder::new(version, BODY_BYTES_MAX);
    let (mut frames, mut start, mut end) = (Vec::new(), 0, 0);
    let mut chunk_sizes = chunk_sizes.iter().cycle();
    while end < stream.len() {
        end = chunk_sizes
            .next()
            .map_or(stream.len(), |chunk_size| stream.len().min(end + chunk_size));
        loop {
            start += count_padding(&stream[start..end]);
            let mut frame = Frame::default();
            let Some(len) = decoder.decode_next(&stream[start..end], &mut frame)? else { break };
            let headers = frame.headers().filter(|(name, _)| *name != b"content-length");
            let headers = headers.map(|(name, value)| (name.to_vec(), value.to_vec())).collect();
            frames.push((headers, frame.body.to_vec()));
            start += len;
        }
    }
    Ok(frames)
}

fn encode_frames(version: Version, frames: &[(Headers, Vec<u8>)]) -> Vec<u8> {
    let mut output = Output::default();
    for (headers, body) in frames {
        let mut frame = FrameWriter::begin(b"SEND\n", version, &mut output);
        headers.iter().for_each(|(name, value)| frame.write_header(name, value));
        frame.finish(body);
    }
    output.bytes
}

fn generate_bytes(alphabet: &'static [u8], len: std::ops::Range<usize>) -> BoxedStrategy<Vec<u8>> {
    prop::collection::vec(prop::sample::select(alphabet), len).boxed()
}

fn generate_frames(alphabet: &'static [u8]) -> impl Strategy<Value = Vec<(Headers, Vec<u8>)>> {
    let headers = prop::collection::btree_map(
        generate_bytes(alphabet, 1..5),
        generate_bytes(alphabet, 0..6),
        0..4,
    );
    let frame = (headers.prop_map(Vec::from_iter), generate_bytes(b"a\0\n\r\xff", 0..9));
    prop::collection::vec(frame, 1..4)
}

fn generate_chunk_sizes() -> impl Strategy<Value = Vec<usize>> {
    prop::collection::vec(1..12usize, 1..6)
}

fn generate_versions() -> impl Strategy<Value = Version> {
    prop::sample::select(&Version::ALL[..])
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(61613),
        failure_persistence: None,
        ..ProptestConfig::with_cases(500)
    })]

    #[test]
    fn frames_survive_any_split(frames in generate_frames(b"acnr:\\\n\r "), chunk_sizes in generate_chunk_sizes()) {
        let stream = encode_frames(Version::V1_2, &frames);
        prop_assert_eq!(decode_stream(Version::V1_2, &stream, &chunk_sizes).unwrap(), frames);
    }

    #[test]
    fn header_is_written_intact_or_omitted(
        version in generate_versions(),
        frames in generate_frames(b"aaaacn:\\\n\r\0\xff"),
    ) {
        let decoded = decode_stream(version, &encode_frames(version, &frames), &[]).unwrap();
        prop_assert_eq!(decoded.len(), frames.len());
        for ((headers, body), (sent_headers, sent_body)) in decoded.iter().zip(&frames) {
            prop_assert_eq!(body, sent_body);
            prop_assert!(headers.iter().all(|header| sent_headers.contains(header)));
        }
    }

    #[test]
    fn random_input_decodes_identically_for_any_split(
        version in generate_versions(),
        pieces in prop::collection::vec(prop::sample::select(&[
            "SEND\n", "a:b\n", "a:b\r\n", "content-length:2\n", "\n", "\r\n", "\0", "\\", "x", ":",
        ][..]), 0..14),
        chunk_sizes in generate_chunk_sizes(),
    ) {
        // The NUL exposes the errors in an incomplete head.
        let stream = pieces.concat() + "\0";
        let read = |chunk_sizes| decode_stream(version, stream.as_bytes(), chunk_sizes).map_err(|error| error.to_string());
        prop_assert_eq!(read(&chunk_sizes), read(&[]));
    }
}

/// Reparsing the frame after each byte would take hours.
#[test]
fn byte_by_byte_input_decodes_in_linear_time() {
    let headers: String = (0..250).map(|index| format!("h{index}:{}\n", "v".repeat(400))).collect();
    let body = "b".repeat(200_000);
    for length in ["", "content-length:200000\n"] {
        let stream = format!("SEND\n{headers}{length}\n{body}\0");
        let frames = decode_stream(Version::V1_2, stream.as_bytes(), &[1]).unwrap();
        assert_eq!((frames[0].0.len(), frames[0].1.len()), (250, body.len()));
    }
}

#[test]
fn each_version_has_its_own_escapes() {
    let value = |version, escaped: &str| {
        let frames =
            decode_stream(version, format!("SEND\nk:{escaped}\n\n\0").as_bytes(), &[]).ok()?;
        Some(to_text(&frames[0].0[0].1).into_owned())
    };
    assert_eq!(value(Version::V1_0, r"\c\t:").unwrap(), r"\c\t:");
    assert_eq!(value(Version::V1_1, r"\c\n\\").unwrap(), ":\n\\");
    assert_eq!(value(Version::V1_2, r"\c\n\\\r").unwrap(), ":\n\\\r");
    assert_eq!(value(Version::V1_1, r"\r"), None);
    assert_eq!(value(Version::V1_2, r"\t"), None);
    assert_eq!(value(Version::V1_2, r"a\"), None);
}
