# A fleet's coordinator: see docs/kubernetes.md. Set the image, --devices and --advertise.
apiVersion: v1
kind: Service
metadata:
  name: fedmocha-coordinator
spec:
  # For devices outside the cluster: LoadBalancer, with its name in --advertise.
  type: ClusterIP
  selector:
    app.kubernetes.io/name: fedmocha-coordinator
  ports:
    - {name: fleet, port: 7447, targetPort: fleet}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: fedmocha-coordinator
spec:
  # One coordinator serves a fleet. A StatefulSet stops it before it starts the next.
  replicas: 1
  serviceName: fedmocha-coordinator
  selector:
    matchLabels:
      app.kubernetes.io/name: fedmocha-coordinator
  template:
    metadata:
      labels:
        app.kubernetes.io/name: fedmocha-coordinator
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 7447
        runAsGroup: 7447
        fsGroup: 7447
        # Otherwise each start would open the keys to the group.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: coordinator
          image: fedmocha:local
          command: [fedmocha, coordinator]
          args:
            - --devices=2
            - --advertise=fedmocha-coordinator:7447
            - --listen=0.0.0.0:7447
          env:
            - {name: FEDMOCHA_STATE, value: /state/fleet}
            # The kubelet's probes speak no TLS, so the health check has a port of its own.
            - {name: FEDMOCHA_HEALTH_LISTEN, value: "0.0.0.0:7449"}
          ports:
            - {name: fleet, containerPort: 7447}
          startupProbe:
            grpc: {port: 7449}
            periodSeconds: 2
            failureThreshold: 300
          # A large fleet can keep the coordinator from answering while it learns the relationships.
          readinessProbe:
            grpc: {port: 7449}
            timeoutSeconds: 10
            failureThreshold: 6
          livenessProbe:
            grpc: {port: 7449}
            periodSeconds: 30
            timeoutSeconds: 30
            failureThreshold: 20
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /state}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 5Gi}
