FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked

FROM debian:bookworm-slim
# The UID is numeric so that Kubernetes can verify that it is not root.
RUN install -d -m 0700 -o 10001 -g 10001 /var/lib/trivium
COPY --from=build /source/target/release/trivium /usr/local/bin/
USER 10001:10001

# Environment variables instead of flags, so that `trivium ctl` in the container also reads them.
ENV TRIVIUM_BIND=0.0.0.0 TRIVIUM_DATA_DIR=/var/lib/trivium
VOLUME /var/lib/trivium
EXPOSE 1883 5672 15672 15674 15675 61613
HEALTHCHECK CMD ["trivium", "ctl", "--quiet", "ping"]
ENTRYPOINT ["trivium"]
CMD ["serve"]
