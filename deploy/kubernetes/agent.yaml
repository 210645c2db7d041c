# One device, beside a site's data: see docs/kubernetes.md.
# Set the image, the file, --name, and the claim that holds the file.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: fedmocha-agent
spec:
  # A second would claim the same name. An agent only dials out, so it has no Service.
  replicas: 1
  serviceName: fedmocha-agent
  selector:
    matchLabels:
      app.kubernetes.io/name: fedmocha-agent
  template:
    metadata:
      labels:
        app.kubernetes.io/name: fedmocha-agent
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 7447
        runAsGroup: 7447
        fsGroup: 7447
        # Otherwise each start would open the device's key to the group.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: agent
          image: fedmocha:local
          command: [fedmocha, agent]
          args:
            - /data/rows.csv
            - --name=site-1
            - --join-file=/invite/invite
            # Half of the limit below. That is the default too, except under cgroup v1.
            - --max-memory=1024
          env:
            - {name: FEDMOCHA_STATE, value: /device/state}
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /device}
            - {name: data, mountPath: /data, readOnly: true}
            - {name: invite, mountPath: /invite, readOnly: true}
      volumes:
        - name: data
          # Read-only here too, or fsGroup would change the group of the site's files.
          persistentVolumeClaim: {claimName: site-data, readOnly: true}
        - name: invite
          # It may be deleted once the device has joined.
          secret: {secretName: fedmocha-invite, optional: true}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
