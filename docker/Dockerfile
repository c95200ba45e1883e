# Holdover's server. Build it from the repository's root: docker build -f docker/Dockerfile .
ARG BUILDER=rust:1.95-bookworm
ARG RUNTIME=debian:bookworm-slim

FROM ${BUILDER} AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path . --root /installed

FROM ${RUNTIME}
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /installed/bin/holdover /usr/local/bin/
ENV HOLDOVER_DATA_DIR=/var/lib/holdover HOLDOVER_LISTEN=0.0.0.0:7878
VOLUME /var/lib/holdover
EXPOSE 7878
ENTRYPOINT ["holdover"]
CMD ["serve"]
