# A worker on one more Docker host. See docs/how-to/deploy.md.
name: trialyard-worker

services:
  worker:
    extends: {file: common.yaml, service: worker}
    environment:
      TRIALYARD_DATABASE_URL: ${TRIALYARD_DATABASE_URL:?set it to the Postgres that all machines share}
      TRIALYARD_BLOB_URL: ${TRIALYARD_BLOB_URL:?set it to the s3:// address that all machines share}

volumes:
  worker-home:
  blobs:
