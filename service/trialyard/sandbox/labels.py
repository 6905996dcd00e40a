"""On all that Trialyard creates. It removes nothing that lacks its own."""

from uuid import UUID

from trialyard.sandbox.protocol import SandboxSpec

INSTALLATION_LABEL = "trialyard.installation"
TRIAL_LABEL = "trialyard.trial"
ATTEMPT_LABEL = "trialyard.attempt"
SANDBOX_LABEL = "trialyard.sandbox"
FIREWALL_LABEL = "trialyard.firewall"


def labels_of(spec: SandboxSpec, installation: UUID) -> dict[str, str]:
    return {INSTALLATION_LABEL: str(installation), TRIAL_LABEL: str(spec.trial_id), ATTEMPT_LABEL: str(spec.attempt_id)}
