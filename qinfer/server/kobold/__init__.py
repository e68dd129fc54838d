"""The API of KoboldAI, with KoboldCpp's additions."""
