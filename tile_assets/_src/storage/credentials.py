"""How a user has signed in to a cloud, where obstore cannot find that out by itself.

obstore reads keys from the environment, and otherwise asks the machine's metadata service. It
knows no AWS profile, and only some of the files that `gcloud` writes. The cloud's SDK knows all.
"""

import configparser
import os
from datetime import timedelta
from pathlib import Path
from typing import Any

from tile_assets._src.storage.backend import RefusedError

CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_REGION",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
    "az": "AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY",
}
"""The schemes, each with its usual variables."""

SIGN_IN = {
    "s3": "To use a profile or SSO, run `pip install boto3`, or export its keys with "
    '`eval "$(aws configure export-credentials --format env)"`',
    "gs": "To use your own account, run `gcloud auth application-default login` and "
    "`pip install google-auth`",
    "az": "To use your own account, run `az login` and `export AZURE_USE_AZURE_CLI=true`",
}

_AWS_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_SKIP_SIGNATURE")
_AWS_SIGN_IN_KEYS = {
    *("aws_access_key_id", "credential_process", "login_session", "role_arn"),
    *("sso_session", "sso_start_url"),
}
_GOOGLE_VARIABLES = ("GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SKIP_SIGNATURE", "GOOGLE_BEARER_TOKEN")
_GOOGLE_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_AWS_KEY_LIFETIME = timedelta(minutes=10)
"""boto3 renews keys 15 minutes before they expire. obstore's default would keep them for 30."""


def sign_in(scheme: str) -> dict[str, Any]:
    """Return the arguments that give obstore the user's credentials. Variables come first."""
    if scheme == "s3" and not any(map(os.environ.get, _AWS_VARIABLES)):
        return _from_aws_profile(profile) if (profile := _aws_profile()) else {}
    if scheme == "gs" and not any(name.startswith(_GOOGLE_VARIABLES) for name in os.environ):
        return _from_google_file(file) if (file := _google_file()).is_file() else {}
    return {}


def _aws_profile() -> str | None:
    """Return the profile with which AWS's own tools would sign in."""
    if named := os.environ.get("AWS_PROFILE") or os.environ.get("AWS_DEFAULT_PROFILE"):
        return named
    files = (
        os.environ.get("AWS_CONFIG_FILE", "~/.aws/config"),
        os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
    )
    settings = configparser.RawConfigParser(strict=False)
    try:
        settings.read(map(os.path.expanduser, files))
    except (configparser.Error, UnicodeError):
        raise RefusedError(  # The parser's message would quote a line, which may hold a secret.
            f"{' or '.join(files)} cannot be parsed. Repair it, or set {CREDENTIALS['s3']}."
        ) from None
    keys = {key for name in settings if name.split()[-1:] == ["default"] for key in settings[name]}
    return "default" if keys & _AWS_SIGN_IN_KEYS else None


def _from_aws_profile(profile: str) -> dict[str, Any]:
    try:
        import boto3
        from obstore.auth.boto3 import Boto3CredentialProvider
    except ImportError:
        raise RefusedError(
            f"AWS_ACCESS_KEY_ID is not set, and the AWS profile {profile} cannot be read without "
            f"boto3. {SIGN_IN['s3']}."
        ) from None
    try:
        session = boto3.Session(profile_name=profile, region_name=os.environ.get("AWS_REGION"))
        provider = Boto3CredentialProvider(session, ttl=_AWS_KEY_LIFETIME)
        provider()  # Now, so that an expired sign-in is reported here.
        endpoint = session.client("s3").meta.endpoint_url
    except Exception as error:
        raise RefusedError(
            f"The AWS profile {profile} gives no credentials: {str(error).rstrip('.')}. Sign in "
            f"with `aws sso login --profile {profile}` or `aws configure --profile {profile}`, "
            f"or set {CREDENTIALS['s3']}."
        ) from None
    # A profile for another server must not send its requests to AWS.
    if endpoint.endswith(".amazonaws.com") or os.environ.get("AWS_ENDPOINT"):
        return {"credential_provider": provider}
    return {"credential_provider": provider, "endpoint": endpoint}


def _google_file() -> Path:
    """Return where the application default credentials are, if there are any."""
    folder = os.environ.get("CLOUDSDK_CONFIG") or os.path.expanduser("~/.config/gcloud")
    named = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")
    return Path(named) if named else Path(folder, "application_default_credentials.json")


def _from_google_file(file: Path) -> dict[str, Any]:
    try:
        import google.auth
        from obstore.auth.google import GoogleCredentialProvider
    except ImportError:  # obstore reads a service account's file, and a plain user's.
        return {"application_credentials": str(file)}
    try:
        credentials, _ = google.auth.default(_GOOGLE_SCOPES)
        provider = GoogleCredentialProvider(credentials)
        provider()
    except Exception as error:
        raise RefusedError(
            f"{file} gives no credentials: {str(error)[:300].rstrip('.')}. Sign in with "
            f"`gcloud auth application-default login`, or set {CREDENTIALS['gs']}."
        ) from None
    return {"credential_provider": provider}
