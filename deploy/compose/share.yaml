# Added to compose.yaml, it lets workers on other machines join. See docs/how-to/deploy.md.
x-blobs: &blobs
  environment:
    TRIALYARD_BLOB_URL: ${TRIALYARD_BLOB_URL:?set it to the s3:// address that all machines share}

services:
  postgres:
    ports: ["${POSTGRES_ADDRESS:?set it to a private address of this machine and a port, such as 10.0.0.5:5432}:5432"]
  api: *blobs
  worker: *blobs
